/* Ctrl-C. */
#pragma once

#include "voltaic.h"

#include <stdbool.h>

/* From now on Ctrl-C exits at once, with the status INTERRUPTED. */
void catch_interrupts(void);

/* From now on the first Ctrl-C only asks to stop, so that there is time to drain the cards and report. */
void defer_interrupts(void);
bool was_interrupted(void);
/* Makes the next Ctrl-C the first again. */
void forget_interrupt(void);

/* Names the context whose requests Ctrl-C cancels. Name NULL before closing it. */
void cancel_on_interrupt(voltaic_context *context);
