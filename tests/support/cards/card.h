/* What simulated cards need of CUDA. */
#pragma once

#include "kernels/device.h"

struct sm_group;

/* Sets aside the index'th of a card's disjoint groups of SMs, and lowers the card's n_cores to its size. */
enum status sm_group_open(struct sm_group **group, struct device *card, int index, int n_sms,
                          struct error *err);
void sm_group_close(struct sm_group *group); /* accepts NULL */
/* Takes a queue that has had no work. */
enum status sm_group_confine(const struct sm_group *group, struct queue *queue, struct error *err);

/* Books the link for that long, from *busy_until or now, and holds the queue until the booking ends. */
void hold_card_queue(struct queue *queue, uint64_t *busy_until, uint64_t nanoseconds);
