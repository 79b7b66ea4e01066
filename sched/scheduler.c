#include "sched/scheduler.h"

#include "sched/cache/admission.h"

#include <math.h>
#include <stdlib.h>

struct scheduler {
    struct pipeline *pipeline;
    struct cache_manager manager;
    int32_t n_vocab, n_embedding;
    struct packing packing;
    struct sequence_list waiting, finished;
    struct batch *completed; /* the batch whose events are being handed out, in three rounds */
    struct {
        int32_t replayed_span, output, settled_span;
    } next;
    uint64_t n_launched, n_retired, tokens_cached, prefixes_reused;
};

enum status scheduler_open(struct scheduler **out, const struct stage *stages, int n_stages,
                           const struct pipeline_settings *settings, bool reuses, struct error *err)
{
    struct scheduler *scheduler = calloc(1, sizeof *scheduler);
    if (!scheduler)
        return fail(err, ERR_MEMORY, "out of memory for the scheduler");
    scheduler->n_vocab = settings->n_vocab;
    scheduler->n_embedding = settings->n_embedding;
    /* Running ahead needs the device that samples a token to embed it too. */
    scheduler->packing =
        (struct packing){.run_ahead = n_stages == 1, .n_micro_batches = settings->use_bridge ? n_stages : 1};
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

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence->phase = SEQUENCE_WAITING;
    TAILQ_INSERT_TAIL(&scheduler->waiting, sequence, link);
}

/* Followers go back to the head of the queue, since they came before all that are waiting. */
static void wake_followers(struct scheduler *scheduler, struct sequence *leader)
{
    for (struct sequence *follower; (follower = TAILQ_LAST(&leader->followers, sequence_list));) {
        TAILQ_REMOVE(&leader->followers, follower, link);
        TAILQ_INSERT_HEAD(&scheduler->waiting, follower, link);
        follower->phase = SEQUENCE_WAITING;
    }
}

static void finish_if_over(struct scheduler *scheduler, struct sequence *sequence)
{
    if (sequence->busy_until > scheduler->n_retired ||
        (!sequence->ended && sequence->position < sequence_rows(sequence)))
        return;
    if (sequence->phase == SEQUENCE_WAITING) {
        TAILQ_REMOVE(&scheduler->waiting, sequence, link);
    } else if (sequence->phase == SEQUENCE_FOLLOWING) {
        TAILQ_REMOVE(&sequence->leader->followers, sequence, link);
    } else {
        dismiss(&scheduler->manager, sequence);
        wake_followers(scheduler, sequence);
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
    finish_if_over(scheduler, sequence);
}

/* Batches in flight may still copy from the prefix, but they run before whatever reuses its slot or pages. */
void scheduler_release(struct scheduler *scheduler, int32_t slot)
{
    struct slot *entry = &scheduler->manager.slots.at[slot];
    if (!scheduler->manager.reuses && entry->n_holds == 1)
        entry->n_tokens = 0;
    slot_release(&scheduler->manager.slots, slot);
}

/* ---- Launching ---- */

static void admit_waiting(struct scheduler *scheduler, struct batch *batch)
{
    batch->n_admissions = 0;
    for (struct sequence *sequence; (sequence = TAILQ_FIRST(&scheduler->waiting));) {
        struct admission admission;
        enum verdict verdict = admit(&scheduler->manager, &admission, sequence, &scheduler->waiting);
        if (verdict == HELD_UP) {
            if (!scheduler->manager.n_running)
                scheduler_end(scheduler, sequence, ERR_LIMIT);
            return;
        }
        if (verdict == ADMITTED) {
            batch->admissions[batch->n_admissions++] = admission;
            scheduler->tokens_cached += sequence->n_cached;
            scheduler->prefixes_reused += sequence->n_cached > 0;
            sequence->busy_until = scheduler->n_launched + 1;
        }
    }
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

/* Returns false if no row is ready. No admission is lost then, since a newly admitted sequence has a row. */
static bool launch_step(struct scheduler *scheduler, struct batch *batch)
{
    const struct capacity *capacity = &scheduler->manager.slots.capacity;
    admit_waiting(scheduler, batch);
    struct step_counts counts =
        choose_shares(batch->shares, &scheduler->manager.running, capacity, scheduler->packing);
    if (!counts.n_rows)
        return false;

    const struct sequence *first = batch->shares[0].sequence;
    size_t n_earlier = first->position > first->first_output ? first->position - first->first_output : 0;
    batch->logits = first->logits ? first->logits + n_earlier * scheduler->n_vocab : NULL;
    batch->step = step_at(batch->step.counts, shape_for(counts, batch->shares, capacity));
    write_step(batch->step, counts, batch->shares);
    scheduler->n_launched++;
    for (struct share *share = batch->shares; share < batch->shares + counts.n_spans; share++) {
        share->sequence->busy_until = scheduler->n_launched;
        share->snapshot_slot = snapshot_slot(&scheduler->manager.slots, share->sequence);
    }
    pipeline_launch(scheduler->pipeline);
    return true;
}

/* ---- A completed batch's events. Each round returns false when it has no more. ---- */

/* Cached rows do not run, so their scores come from the host's records, ahead of the step's own. */
static bool next_cached_score(struct scheduler *scheduler, struct sched_event *event)
{
    const struct batch *batch = scheduler->completed;
    const struct slots *slots = &scheduler->manager.slots;
    for (int32_t *span = &scheduler->next.replayed_span; *span < batch->step.counts->n_spans; ++*span) {
        struct sequence *sequence = batch->shares[*span].sequence;
        if (sequence->ended || !scores_prompt(sequence) || sequence->n_replayed == sequence->n_cached)
            continue;
        size_t row = row_index(slots, sequence->slot, sequence->n_replayed++);
        *event = (struct sched_event){EVENT_SCORE, sequence, slots->scores[row].result,
                                      slots->top_logprobs[row], .position = sequence->n_replayed};
        return true;
    }
    return false;
}

static void fail_at(struct scheduler *scheduler, struct sequence *sequence, int32_t position)
{
    if (!sequence->ended)
        sequence->failed_at = position;
    scheduler_end(scheduler, sequence, ERR_NUMERIC);
}

static bool next_result(struct scheduler *scheduler, struct sched_event *event)
{
    const struct batch *batch = scheduler->completed;
    struct slots *slots = &scheduler->manager.slots;
    while (scheduler->next.output < batch->step.counts->n_outputs) {
        struct step_result result = batch->results[scheduler->next.output];
        const struct step_result *top_logprobs = batch->top_logprobs[scheduler->next.output];
        struct step_output output = batch->step.outputs[scheduler->next.output++];
        struct sequence *sequence = batch->shares[output.span].sequence;
        int32_t position = batch->step.rows[output.row].position;
        if (isnan(result.logprob))
            fail_at(scheduler, sequence, position);
        if (sequence->ended || sequence->logits)
            continue;
        note_score(slots, row_index(slots, sequence->slot, position),
                   (struct row_score){result, sequence->sampling.n_top_logprobs}, top_logprobs);
        bool is_sampled = output.target == TARGET_SAMPLE;
        if (is_sampled) {
            sequence->last_token = result.token;
            sequence->n_sampled++;
            note_tokens(slots, sequence->slot, position + 1, &result.token,
                        position + 1 < sequence_rows(sequence));
        }
        *event = (struct sched_event){is_sampled ? EVENT_TOKEN : EVENT_SCORE, sequence, result, top_logprobs,
                                      .position = position + 1};
        return true;
    }
    return false;
}

static bool add_finite(float *sums, const float *more, int32_t width)
{
    bool are_finite = true;
    for (int32_t i = 0; i < width; i++) {
        sums[i] += more[i];
        are_finite &= isfinite(sums[i]) != 0;
    }
    return are_finite;
}

static bool next_settled(struct scheduler *scheduler, struct sched_event *event)
{
    const struct batch *batch = scheduler->completed;
    while (scheduler->next.settled_span < batch->step.counts->n_spans) {
        size_t index = scheduler->next.settled_span++;
        struct sequence *sequence = batch->shares[index].sequence;
        const struct step_span *span = &batch->step.spans[index];
        int32_t n_computed = span->position + span->n_rows, width = scheduler->n_embedding;
        if (span->n_summed && !sequence->ended &&
            !add_finite(sequence->sums, batch->sums + index * width, width))
            fail_at(scheduler, sequence, n_computed - 1);
        if (note_computed(&scheduler->manager, sequence, n_computed))
            wake_followers(scheduler, sequence);
        if (!sequence->failure && sequence->kept_slot != NO_SLOT &&
            scheduler->manager.slots.at[sequence->kept_slot].n_tokens) {
            *event =
                (struct sched_event){EVENT_KEPT, sequence, .slot = sequence->kept_slot,
                                     .position = scheduler->manager.slots.at[sequence->kept_slot].n_tokens};
            sequence->kept_slot = NO_SLOT;
            return true;
        }
        if (!sequence->ended && n_computed < sequence->n_prompt) {
            *event = (struct sched_event){EVENT_PROGRESS, sequence, .position = n_computed};
            return true;
        }
    }
    return false;
}

/* Cancelled sequences must end before the batch's results are read, since the stages may have skipped it. */
static void end_cancelled(struct scheduler *scheduler, const struct batch *batch)
{
    for (int32_t span = 0; batch && span < batch->step.counts->n_spans; span++)
        if (was_cancelled(batch->shares[span].sequence))
            scheduler_end(scheduler, batch->shares[span].sequence, ERR_CANCELLED);
}

static void retire_completed(struct scheduler *scheduler)
{
    pipeline_retire(scheduler->pipeline);
    scheduler->completed = NULL;
    scheduler->n_retired++;
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->manager.running), *next; sequence;
         sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        finish_if_over(scheduler, sequence);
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
        if (next_cached_score(scheduler, event) || next_result(scheduler, event) ||
            next_settled(scheduler, event))
            return STATUS_OK;
        retire_completed(scheduler);
    }
    if (next_finished(scheduler, event))
        return STATUS_OK;

    struct batch *vacant;
    while ((vacant = pipeline_vacant(scheduler->pipeline)) && launch_step(scheduler, vacant))
        continue;
    if (next_finished(scheduler, event)) /* admission may have refused a sequence */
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
    counts->steps = scheduler->n_launched;
    counts->tokens_cached = scheduler->tokens_cached;
    counts->prefixes_reused = scheduler->prefixes_reused;
    return pipeline_count(scheduler->pipeline, &counts->pipeline, err);
}

enum status scheduler_pause(struct scheduler *scheduler, struct slots **slots, struct error *err)
{
    *slots = &scheduler->manager.slots;
    return pipeline_drain(scheduler->pipeline, err);
}
