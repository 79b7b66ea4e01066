#include "sched/scheduler_internal.h"

#include <stdlib.h>
#include <string.h>

enum status scheduler_open(struct scheduler **out, const struct stage *stages, int n_stages,
                           const struct pipeline_settings *settings, bool reuses, struct error *err)
{
    struct scheduler *scheduler = calloc(1, sizeof *scheduler);
    if (!scheduler)
        return fail(err, ERR_MEMORY, "out of memory for the scheduler");
    scheduler->n_vocab = settings->n_vocab;
    scheduler->n_embedding = settings->n_embedding;
    scheduler->has_one_stage = n_stages == 1;
    scheduler->needs_tokens = settings->needs_tokens;
    scheduler->packing.n_micro_batches = settings->use_bridge ? n_stages : 1;
    scheduler->drafting.drafters = settings->drafters;
    scheduler->row_cost = settings->row_cost;
    scheduler->manager.reuses = reuses;
    TAILQ_INIT(&scheduler->waiting);
    TAILQ_INIT(&scheduler->manager.running);
    TAILQ_INIT(&scheduler->finished);
    if (pipeline_open(&scheduler->pipeline, stages, n_stages, settings, err) ||
        slots_open(&scheduler->manager.slots, &settings->capacity, pipeline_page_table(scheduler->pipeline),
                   err)) {
        scheduler_close(scheduler);
        return err->status;
    }
    *out = scheduler;
    return STATUS_OK;
}

void scheduler_close(struct scheduler *scheduler)
{
    if (!scheduler)
        return;
    pipeline_close(scheduler->pipeline);
    slots_close(&scheduler->manager.slots);
    free(scheduler);
}

/* ---- A sequence's life ---- */

static void enqueue(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence->phase = SEQUENCE_WAITING;
    insert_by_arrival(&scheduler->waiting, sequence);
}

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence->arrival = ++scheduler->n_arrivals;
    enqueue(scheduler, sequence);
}

void wake_followers(struct scheduler *scheduler, struct sequence *leader)
{
    scheduler->held_up = 0; /* a checkpoint or a slot has come free */
    for (struct sequence *follower; (follower = TAILQ_LAST(&leader->followers, sequence_list));) {
        TAILQ_REMOVE(&leader->followers, follower, link);
        enqueue(scheduler, follower);
    }
}

/* A preempted sequence keeps its tokens, and forgets what came of rows that it may compute again. */
static void requeue(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence->is_preempted = false;
    sequence->position = sequence->mtp.n_drafts = 0;
    if (sequence->kept_slot == NO_SLOT) /* the owner has its prefix already */
        sequence->n_kept = 0;
    if (sequence->n_scored == sequence->n_prompt - 1)
        sequence->first_output = sequence->n_scored;
    if (sequence->sums)
        memset(sequence->sums, 0, scheduler->n_embedding * sizeof *sequence->sums);
    scheduler->counts.preemptions++;
    enqueue(scheduler, sequence);
}

static bool is_over(const struct sequence *sequence)
{
    return sequence->ended || sequence->position == sequence_rows(sequence);
}

static bool is_leaving(const struct sequence *sequence)
{
    return is_over(sequence) || sequence->is_preempted;
}

/* A sequence that is over or preempted leaves once no batch in flight holds it. */
static void leave_if_due(struct scheduler *scheduler, struct sequence *sequence)
{
    if (sequence->busy_until > scheduler->n_retired || !is_leaving(sequence))
        return;
    if (sequence->phase == SEQUENCE_WAITING) {
        TAILQ_REMOVE(&scheduler->waiting, sequence, link);
    } else if (sequence->phase == SEQUENCE_FOLLOWING) {
        TAILQ_REMOVE(&sequence->leader->followers, sequence, link);
    } else {
        dismiss(&scheduler->manager, sequence);
        wake_followers(scheduler, sequence);
    }
    if (!is_over(sequence)) {
        requeue(scheduler, sequence);
        return;
    }
    sequence->phase = SEQUENCE_FINISHED;
    TAILQ_INSERT_TAIL(&scheduler->finished, sequence, link);
}

void scheduler_end(struct scheduler *scheduler, struct sequence *sequence, enum status failure)
{
    if (sequence->ended || sequence->phase == SEQUENCE_FINISHED)
        return;
    sequence->ended = true;
    sequence->failure = failure;
    leave_if_due(scheduler, sequence);
}

/* Batches in flight may still copy from the prefix, but they run before whatever reuses its slot or pages. */
void scheduler_release(struct scheduler *scheduler, int32_t slot)
{
    struct slot *entry = &scheduler->manager.slots.at[slot];
    if (!scheduler->manager.reuses && entry->n_holds == 1)
        entry->n_tokens = 0;
    slot_release(&scheduler->manager.slots, slot);
    scheduler->held_up = 0;
}

/* ---- Launching ---- */

/* Ends a sequence as if n_rows were all that the context held. */
static void cut_short(struct scheduler *scheduler, struct sequence *sequence, int32_t n_rows)
{
    sequence->max_tokens = n_rows - sequence->n_prompt + 1;
    sequence->position = n_rows;
    leave_if_due(scheduler, sequence);
}

/* Pages go to the oldest first, so it always advances. Returns false if some sequence has to wait for one. */
static bool grow_running(struct scheduler *scheduler)
{
    struct sequence_list *running = &scheduler->manager.running;
    for (struct sequence *sequence = TAILQ_FIRST(running); sequence; sequence = TAILQ_NEXT(sequence, link)) {
        while (!is_leaving(sequence) && !grow(&scheduler->manager, sequence)) {
            for (const struct sequence *other = TAILQ_FIRST(running); other; other = TAILQ_NEXT(other, link))
                if (is_leaving(other)) /* its pages will soon be spare */
                    return false;
            struct sequence *youngest = TAILQ_LAST(running, sequence_list);
            if (youngest == sequence) { /* it loses nothing by waiting for the older ones, if there are any */
                if (sequence == TAILQ_FIRST(running))
                    cut_short(scheduler, sequence, sequence->position);
                return false;
            }
            youngest->is_preempted = true;
            leave_if_due(scheduler, youngest);
        }
    }
    return true;
}

static void add_copy(struct batch *batch, struct prefix_copy copy)
{
    if (copy.to_slot != NO_SLOT && (copy.from_slot != NO_SLOT || copy.from_page >= 0))
        batch->commands[batch->n_commands++] = (struct command){COMMAND_COPY, .copy = copy};
}

static void admit_waiting(struct scheduler *scheduler, struct batch *batch)
{
    for (struct sequence *sequence;
         (sequence = TAILQ_FIRST(&scheduler->waiting)) && sequence->arrival != scheduler->held_up;) {
        struct prefix_copy copy;
        enum verdict verdict = admit(&scheduler->manager, &copy, sequence, &scheduler->waiting);
        if (verdict == ADMITTED) {
            add_copy(batch, copy);
            sequence->busy_until = scheduler->n_launched + 1;
            if (!sequence->has_started) {
                sequence->n_cached = sequence->n_skipped;
                scheduler->counts.tokens_cached += sequence->n_cached;
                scheduler->counts.prefixes_reused += sequence->n_cached > 0;
            }
            sequence->has_started = true;
        } else if (verdict == HELD_UP && scheduler->manager.n_running) {
            scheduler->held_up = sequence->arrival;
        } else if (verdict == HELD_UP) { /* by kept prefixes, so waiting would free nothing */
            if (sequence->n_sampled)
                cut_short(scheduler, sequence, count_tokens(sequence) - 1);
            else
                scheduler_end(scheduler, sequence, ERR_LIMIT);
            return;
        }
    }
}

/* The stages learn of a sequence's new pages with its next rows. */
static void add_map(struct batch *batch, struct sequence *sequence)
{
    if (sequence->n_mapped < sequence->n_pages)
        batch->commands[batch->n_commands++] = (struct command){
            COMMAND_MAP, .map = {sequence->slot, sequence->n_mapped, sequence->n_pages - sequence->n_mapped}};
    sequence->n_mapped = sequence->n_pages;
}

/* Returns the slot of the checkpoint at the end of the span just written, if that needs a snapshot. */
static int32_t snapshot_slot(struct slots *slots, const struct sequence *sequence)
{
    for (const struct checkpoint *checkpoint = sequence->checkpoints;
         checkpoint < sequence->checkpoints + sequence->n_checkpoints; checkpoint++) {
        if (takes_snapshots(&slots->capacity) && checkpoint->n_tokens == sequence->position) {
            slots->at[checkpoint->slot].parity = sequence->parity;
            return checkpoint->slot;
        }
    }
    return NO_SLOT;
}

/* The device that samples a token embeds it, and the host need not see it. */
static bool may_run_ahead(const struct scheduler *scheduler)
{
    return scheduler->has_one_stage && !scheduler->needs_tokens;
}

/* Adds any drafts to the step's shares and counts, and says what the MTP block is to draft after it. */
static void plan_drafts(struct scheduler *scheduler, struct batch *batch, struct step_counts *counts)
{
    const struct capacity *capacity = &scheduler->manager.slots.capacity;
    struct share *end = batch->shares + counts->n_spans;
    batch->draft_shape = (struct step_shape){0};
    if (suits_drafts(batch->shares, *counts, capacity)) {
        for (struct share *share = batch->shares; share < end; share++)
            grow_ahead(&scheduler->manager, share->sequence, share->n_rows + 2 * capacity->max_drafts);
        batch->draft_shape = add_drafts(&scheduler->drafting, batch->shares, counts, capacity);
    }
    batch->downloads_drafts = !may_run_ahead(scheduler); /* masks need them too */
    for (struct share *share = batch->shares; share < end; share++) {
        batch->downloads_drafts |= share->sequence->constraint != NULL;
        share->sequence->mtp.n_drafts = batch->draft_shape.draft_depth;
        share->sequence->awaits_drafts = batch->draft_shape.draft_depth || share->n_drafts;
    }
}

/* A sequence does not run ahead if it has drafts, or if its constraint may give it some. On one stage all
 * others then wait with it, since they would otherwise fall into steps of their own, and each step reads all
 * the weights. */
static bool awaits_token(const struct scheduler *scheduler)
{
    if (!scheduler->has_one_stage || scheduler->n_launched == scheduler->n_retired)
        return false;
    const struct cache_manager *manager = &scheduler->manager;
    bool may_force = offers_forced(&scheduler->drafting, &manager->slots.capacity, manager->n_running);
    for (const struct sequence *sequence = TAILQ_FIRST(&manager->running); sequence;
         sequence = TAILQ_NEXT(sequence, link))
        if ((sequence->awaits_drafts || scheduler->needs_tokens || (sequence->constraint && may_force)) &&
            !sequence->ended && sequence->position >= count_tokens(sequence))
            return true;
    return false;
}

/* A constrained row that runs ahead gets its mask while the device works on it. */
static bool needs_later_masks(const struct share *shares, int32_t n_spans)
{
    for (const struct share *share = shares; share < shares + n_spans; share++)
        if (share->sequence->constraint && share->sequence->position >= count_tokens(share->sequence))
            return true;
    return false;
}

/* Returns false if no row is ready. No admission is lost then, since a newly admitted sequence has a row. */
static bool launch_step(struct scheduler *scheduler, struct batch *batch)
{
    struct slots *slots = &scheduler->manager.slots;
    const struct capacity *capacity = &slots->capacity;
    if (awaits_token(scheduler))
        return false;
    batch->n_commands = 0;
    if (grow_running(scheduler))
        admit_waiting(scheduler, batch);
    scheduler->packing.n_rows = rows_for_step(&scheduler->manager.running, capacity, scheduler->row_cost);
    scheduler->packing.run_ahead =
        may_run_ahead(scheduler) &&
        !expects_lookup(&scheduler->drafting, &scheduler->manager.running, capacity);
    struct step_counts counts =
        choose_shares(batch->shares, &scheduler->manager.running, capacity, scheduler->packing);
    if (!counts.n_rows)
        return false;
    plan_drafts(scheduler, batch, &counts);

    const struct sequence *first = batch->shares[0].sequence;
    size_t n_earlier = first->position > first->first_output ? first->position - first->first_output : 0;
    batch->logits = first->logits ? first->logits + n_earlier * scheduler->n_vocab : NULL;
    batch->has_device_logits = first->has_device_logits;
    batch->step = step_at(batch->step.counts, shape_for(counts, batch->shares, capacity));
    batch->is_held = needs_later_masks(batch->shares, counts.n_spans);
    batch->step.shape.defers_sampling = batch->is_held && count_pieces(batch->step.shape) == 1;
    for (int32_t i = 0; scheduler->needs_tokens && i < counts.n_spans * MAX_HISTORY; i++) {
        const struct sequence *sequence = batch->shares[i / MAX_HISTORY].sequence;
        int32_t position = sequence->position - 1 - i % MAX_HISTORY;
        batch->earlier[i] = position < 0 ? -1 : sequence->tokens[position];
    }
    write_step(batch->step, counts, batch->shares);
    if (!batch->is_held)
        write_filters(&batch->filters, pipeline_bases(scheduler->pipeline), batch->step, batch->shares);
    scheduler->n_launched++;
    scheduler->counts.short_steps +=
        counts.n_rows == scheduler->packing.n_rows && counts.n_rows < capacity->max_rows;
    for (const struct step_row *row = batch->step.rows; row < batch->step.rows + counts.n_rows; row++)
        note_tokens(slots, row->slot, row->position, &row->token, 1);
    for (struct share *share = batch->shares; share < batch->shares + counts.n_spans; share++) {
        share->sequence->busy_until = scheduler->n_launched;
        add_map(batch, share->sequence);
    }
    batch->n_before = batch->n_commands;
    for (struct share *share = batch->shares; share < batch->shares + counts.n_spans; share++)
        add_copy(batch,
                 (struct prefix_copy){snapshot_slot(slots, share->sequence), share->sequence->slot, -1, -1});
    pipeline_launch(scheduler->pipeline);
    return true;
}

/* ---- Completing ---- */

/* Cancelled sequences must end before the batch's results are read, since the stages may have skipped it. */
static void end_cancelled(struct scheduler *scheduler, const struct batch *batch)
{
    for (int32_t span = 0; batch && span < batch->step.counts->n_spans; span++)
        if (was_cancelled(batch->shares[span].sequence))
            scheduler_end(scheduler, batch->shares[span].sequence, ERR_CANCELLED);
}

static void retire_completed(struct scheduler *scheduler)
{
    struct batch *held = pipeline_held(scheduler->pipeline);
    if (held) {
        write_filters(&held->filters, pipeline_bases(scheduler->pipeline), held->step, held->shares);
        pipeline_release(scheduler->pipeline);
    }
    pipeline_retire(scheduler->pipeline);
    scheduler->completed = NULL;
    scheduler->n_retired++;
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->manager.running), *next; sequence;
         sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        leave_if_due(scheduler, sequence);
    }
}

static bool next_finished(struct scheduler *scheduler, struct sched_event *event)
{
    struct sequence *sequence = TAILQ_FIRST(&scheduler->finished);
    if (!sequence)
        return false;
    TAILQ_REMOVE(&scheduler->finished, sequence, link);
    *event = (struct sched_event){.kind = EVENT_DONE, .sequence = sequence};
    return true;
}

/* A step's results go out before another is packed, so that a sequence that stops wastes one row at most. */
enum status scheduler_next(struct scheduler *scheduler, struct sched_event *event, struct error *err)
{
    if (scheduler->completed) {
        if (next_batch_event(scheduler, event))
            return STATUS_OK;
        retire_completed(scheduler);
    }
    if (next_finished(scheduler, event))
        return STATUS_OK;

    struct batch *vacant;
    while ((vacant = pipeline_vacant(scheduler->pipeline)) && launch_step(scheduler, vacant))
        continue;
    if (next_finished(scheduler, event)) /* one may have ended for want of pages */
        return STATUS_OK;

    if (pipeline_await(scheduler->pipeline, &scheduler->completed, err))
        return err->status;
    end_cancelled(scheduler, scheduler->completed);
    scheduler->next.replayed_span = scheduler->next.output = scheduler->next.settled_span = 0;
    *event = (struct sched_event){.kind = scheduler->completed ? EVENT_STEP : EVENT_IDLE};
    return STATUS_OK;
}

enum status scheduler_count(struct scheduler *scheduler, struct scheduler_counts *counts, struct error *err)
{
    *counts = scheduler->counts;
    counts->steps = scheduler->n_launched;
    counts->draft_rounds = scheduler->drafting.n_rounds;
    counts->drafts_made = scheduler->drafting.n_made;
    counts->drafts_accepted = scheduler->drafting.n_accepted;
    return pipeline_count(scheduler->pipeline, &counts->pipeline, err);
}

struct queue *scheduler_last_queue(const struct scheduler *scheduler)
{
    return pipeline_last_queue(scheduler->pipeline);
}

enum status scheduler_pause(struct scheduler *scheduler, struct slots **slots, struct error *err)
{
    *slots = &scheduler->manager.slots;
    scheduler->held_up = 0;
    return pipeline_drain(scheduler->pipeline, err);
}
