/* Without the CUDA back end no card opens, so nothing can reach these with one. */
#include "tests/support/cards/card.h"

#include <stdlib.h>

enum status sm_group_open(struct sm_group **group, struct device *card, int index, int n_sms,
                          struct error *err)
{
    (void)group, (void)card, (void)index, (void)n_sms, (void)err;
    abort();
}

void sm_group_close(struct sm_group *group)
{
    (void)group;
}

enum status sm_group_confine(const struct sm_group *group, struct queue *queue, struct error *err)
{
    (void)group, (void)queue, (void)err;
    abort();
}

void hold_card_queue(struct queue *queue, uint64_t *busy_until, uint64_t nanoseconds)
{
    (void)queue, (void)busy_until, (void)nanoseconds;
    abort();
}
