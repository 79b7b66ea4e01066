/* Ctrl-C. */
#include "cli/common/console.h"

#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

static atomic_bool deferred, interrupted, cancelling;
static voltaic_context *_Atomic watched;

static void on_interrupt(int number)
{
    (void)number;
    if (!deferred || atomic_exchange(&interrupted, true))
        _exit(INTERRUPTED);
    cancelling = true;
    voltaic_context *context = watched;
    if (context)
        voltaic_cancel(context, 0);
    cancelling = false;
}

void catch_interrupts(void)
{
    /* No SA_RESTART: a write to a stalled pipe must give up. */
    struct sigaction action = {.sa_handler = on_interrupt};
    sigaction(SIGINT, &action, NULL);
}

void defer_interrupts(void)
{
    deferred = true;
}

bool was_interrupted(void)
{
    return interrupted;
}

void forget_interrupt(void)
{
    interrupted = false;
}

void cancel_on_interrupt(voltaic_context *context)
{
    watched = context;
    /* The handler may be running on a worker thread, and still hold the context named before. */
    while (cancelling)
        continue;
}
