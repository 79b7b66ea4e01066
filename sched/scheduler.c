#include "sched/scheduler.h"

#include <math.h>
#include <stdlib.h>

struct scheduler {
    struct pipeline *pipeline;
    struct gate gate;
    int32_t n_vocab, n_embedding;
    struct packing packing;
    struct sequence_list waiting, finished;
    struct flight *landed; /* whose news is being handed out, in three rounds */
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
    /* Running ahead needs the device that draws a token to embed it too. */
    scheduler->packing =
        (struct packing){.run_ahead = n_stages == 1, .n_teams = settings->use_bridge ? n_stages : 1};
    scheduler->gate.reuses = reuses;
    TAILQ_INIT(&scheduler->waiting);
    TAILQ_INIT(&scheduler->gate.running);
    TAILQ_INIT(&scheduler->finished);
    if (pipeline_open(&scheduler->pipeline, stages, n_stages, settings, err) ||
        slots_open(&scheduler->gate.slots, &settings->capacity, pipeline_page_table(scheduler->pipeline),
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
    slots_close(&scheduler->gate.slots);
    free(scheduler);
}

/* ---- A sequence's life ---- */

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence->phase = SEQUENCE_WAITING;
    TAILQ_INSERT_TAIL(&scheduler->waiting, sequence, link);
}

/* They came before all that are waiting. */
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
        dismiss(&scheduler->gate, sequence);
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

/* Steps in flight may still copy from it, but they precede whatever reuses its slot or pages. */
void scheduler_release(struct scheduler *scheduler, int32_t slot)
{
    struct slot *entry = &scheduler->gate.slots.at[slot];
    if (!scheduler->gate.reuses && entry->n_holds == 1)
        entry->n_tokens = 0;
    slot_release(&scheduler->gate.slots, slot);
}

/* ---- Launching ---- */

static void admit_waiting(struct scheduler *scheduler, struct flight *flight)
{
    flight->n_admissions = 0;
    for (struct sequence *sequence; (sequence = TAILQ_FIRST(&scheduler->waiting));) {
        struct admission admission;
        enum verdict verdict = admit(&scheduler->gate, &admission, sequence, &scheduler->waiting);
        if (verdict == HELD_UP) {
            if (!scheduler->gate.n_running)
                scheduler_end(scheduler, sequence, ERR_LIMIT);
            return;
        }
        if (verdict == ADMITTED) {
            flight->admissions[flight->n_admissions++] = admission;
            scheduler->tokens_cached += sequence->n_cached;
            scheduler->prefixes_reused += sequence->n_cached > 0;
            sequence->busy_until = scheduler->n_launched + 1;
        }
    }
}

/* The slot that takes a copy of the state or the rings after the span that has just been written. */
static int32_t snapshot_slot(struct slots *slots, const struct sequence *sequence)
{
    for (const struct mark *mark = sequence->marks; mark < sequence->marks + sequence->n_marks; mark++) {
        if (takes_snapshots(&slots->capacity) && mark->n_tokens == sequence->position) {
            slots->at[mark->slot].parity = sequence->parity;
            return mark->slot;
        }
    }
    return NO_SLOT;
}

/* False if no row is ready. A sequence that was just admitted always has one. */
static bool launch_step(struct scheduler *scheduler, struct flight *flight)
{
    const struct capacity *capacity = &scheduler->gate.slots.capacity;
    admit_waiting(scheduler, flight);
    struct step_counts counts =
        choose_shares(flight->shares, &scheduler->gate.running, capacity, scheduler->packing);
    if (!counts.n_rows)
        return false;

    const struct sequence *first = flight->shares[0].sequence;
    size_t n_earlier = first->position > first->first_output ? first->position - first->first_output : 0;
    flight->logits = first->logits ? first->logits + n_earlier * scheduler->n_vocab : NULL;
    flight->step = step_at(flight->step.counts, shape_for(counts, flight->shares, capacity));
    write_step(flight->step, counts, flight->shares);
    scheduler->n_launched++;
    for (struct share *share = flight->shares; share < flight->shares + counts.n_spans; share++) {
        share->sequence->busy_until = scheduler->n_launched;
        share->snapshot_slot = snapshot_slot(&scheduler->gate.slots, share->sequence);
    }
    pipeline_launch(scheduler->pipeline);
    return true;
}

/* ---- Landing. Each round is false when the flight has no more for it. ---- */

static bool next_cached_score(struct scheduler *scheduler, struct news *news)
{
    const struct flight *flight = scheduler->landed;
    const struct slots *slots = &scheduler->gate.slots;
    for (int32_t *span = &scheduler->next.replayed_span; *span < flight->step.counts->n_spans; ++*span) {
        struct sequence *sequence = flight->shares[*span].sequence;
        if (sequence->ended || !scores_prompt(sequence) || sequence->n_replayed == sequence->n_cached)
            continue;
        size_t row = row_index(slots, sequence->slot, sequence->n_replayed++);
        *news = (struct news){NEWS_SCORE, sequence, slots->scores[row].result, slots->alternatives[row],
                              .position = sequence->n_replayed};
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

static bool next_result(struct scheduler *scheduler, struct news *news)
{
    const struct flight *flight = scheduler->landed;
    struct slots *slots = &scheduler->gate.slots;
    while (scheduler->next.output < flight->step.counts->n_outputs) {
        struct step_result result = flight->results[scheduler->next.output];
        const struct step_result *alternatives = flight->alternatives[scheduler->next.output];
        struct step_output output = flight->step.outputs[scheduler->next.output++];
        struct sequence *sequence = flight->shares[output.span].sequence;
        int32_t position = flight->step.rows[output.row].position;
        if (isnan(result.logprob))
            fail_at(scheduler, sequence, position);
        if (sequence->ended || sequence->logits)
            continue;
        note_score(slots, row_index(slots, sequence->slot, position),
                   (struct row_score){result, sequence->sampling.n_alternatives}, alternatives);
        bool drawn = output.target == TARGET_DRAW;
        if (drawn) {
            sequence->last_token = result.token;
            sequence->n_drawn++;
            note_tokens(slots, sequence->slot, position + 1, &result.token,
                        position + 1 < sequence_rows(sequence));
        }
        *news = (struct news){drawn ? NEWS_TOKEN : NEWS_SCORE, sequence, result, alternatives,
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

static bool next_settled(struct scheduler *scheduler, struct news *news)
{
    const struct flight *flight = scheduler->landed;
    while (scheduler->next.settled_span < flight->step.counts->n_spans) {
        size_t index = scheduler->next.settled_span++;
        struct sequence *sequence = flight->shares[index].sequence;
        const struct step_span *span = &flight->step.spans[index];
        int32_t n_landed = span->position + span->n_rows, width = scheduler->n_embedding;
        if (span->n_summed && !sequence->ended &&
            !add_finite(sequence->sums, flight->sums + index * width, width))
            fail_at(scheduler, sequence, n_landed - 1);
        if (note_landing(&scheduler->gate, sequence, n_landed))
            wake_followers(scheduler, sequence);
        if (!sequence->failure && sequence->kept_slot != NO_SLOT &&
            scheduler->gate.slots.at[sequence->kept_slot].n_tokens) {
            *news = (struct news){NEWS_KEPT, sequence, .slot = sequence->kept_slot,
                                  .position = scheduler->gate.slots.at[sequence->kept_slot].n_tokens};
            sequence->kept_slot = NO_SLOT;
            return true;
        }
        if (!sequence->ended && n_landed < sequence->n_prompt) {
            *news = (struct news){NEWS_PROGRESS, sequence, .position = n_landed};
            return true;
        }
    }
    return false;
}

/* Before any of the flight's results is read, since stages may have skipped it. */
static void end_cancelled(struct scheduler *scheduler, const struct flight *flight)
{
    for (int32_t span = 0; flight && span < flight->step.counts->n_spans; span++)
        if (was_cancelled(flight->shares[span].sequence))
            scheduler_end(scheduler, flight->shares[span].sequence, ERR_CANCELLED);
}

static void retire_landed(struct scheduler *scheduler)
{
    pipeline_retire(scheduler->pipeline);
    scheduler->landed = NULL;
    scheduler->n_retired++;
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->gate.running), *next; sequence;
         sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        finish_if_over(scheduler, sequence);
    }
}

static bool next_finished(struct scheduler *scheduler, struct news *news)
{
    struct sequence *sequence = TAILQ_FIRST(&scheduler->finished);
    if (!sequence)
        return false;
    TAILQ_REMOVE(&scheduler->finished, sequence, link);
    *news = (struct news){.kind = NEWS_DONE, .sequence = sequence};
    return true;
}

/* A step's results go out before another is packed, so that a sequence that stops wastes one row at most. */
enum status scheduler_next(struct scheduler *scheduler, struct news *news, struct error *err)
{
    if (scheduler->landed) {
        if (next_cached_score(scheduler, news) || next_result(scheduler, news) ||
            next_settled(scheduler, news))
            return STATUS_OK;
        retire_landed(scheduler);
    }
    if (next_finished(scheduler, news))
        return STATUS_OK;

    struct flight *vacant;
    while ((vacant = pipeline_vacant(scheduler->pipeline)) && launch_step(scheduler, vacant))
        continue;
    if (next_finished(scheduler, news)) /* one that admission refused */
        return STATUS_OK;

    if (pipeline_land(scheduler->pipeline, &scheduler->landed, err))
        return err->status;
    end_cancelled(scheduler, scheduler->landed);
    scheduler->next.replayed_span = scheduler->next.output = scheduler->next.settled_span = 0;
    *news = (struct news){.kind = scheduler->landed ? NEWS_STEP : NEWS_IDLE};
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
    *slots = &scheduler->gate.slots;
    return pipeline_drain(scheduler->pipeline, err);
}
