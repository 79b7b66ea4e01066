#include "sched/scheduler.h"

#include <math.h>
#include <stdlib.h>

struct scheduler {
    struct pipeline *pipeline;
    struct places places;
    int32_t n_vocab;
    struct packing packing;
    struct sequence_list waiting, running, finished, kept;
    struct flight *landed; /* whose results are being handed out */
    int32_t next_output;
    uint64_t n_launched, n_retired, tokens_cached;
};

enum status scheduler_open(struct scheduler **out, const struct stage *stages, int n_stages,
                           const struct pipeline_settings *settings, struct error *err)
{
    struct scheduler *scheduler = calloc(1, sizeof *scheduler);
    if (!scheduler)
        return fail(err, ERR_MEMORY, "out of memory for the scheduler");
    scheduler->n_vocab = settings->n_vocab;
    /* Running ahead needs the device that draws a token to embed it too. */
    scheduler->packing =
        (struct packing){.run_ahead = n_stages == 1, .n_teams = settings->use_bridge ? n_stages : 1};
    TAILQ_INIT(&scheduler->waiting);
    TAILQ_INIT(&scheduler->running);
    TAILQ_INIT(&scheduler->finished);
    TAILQ_INIT(&scheduler->kept);
    if (pipeline_open(&scheduler->pipeline, stages, n_stages, settings, err) ||
        places_open(&scheduler->places, &settings->capacity, pipeline_page_table(scheduler->pipeline), err)) {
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
    places_close(&scheduler->places);
    free(scheduler);
}

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence->phase = SEQUENCE_WAITING;
    TAILQ_INSERT_TAIL(&scheduler->waiting, sequence, link);
}

static bool stays(const struct sequence *sequence)
{
    return sequence->keep && !sequence->ended;
}

static void finish_if_over(struct scheduler *scheduler, struct sequence *sequence)
{
    if (sequence->busy_until > scheduler->n_retired ||
        (!sequence->ended && sequence->position < sequence_rows(sequence)))
        return;
    if (sequence->phase == SEQUENCE_WAITING) {
        TAILQ_REMOVE(&scheduler->waiting, sequence, link);
    } else {
        TAILQ_REMOVE(&scheduler->running, sequence, link);
        if (!stays(sequence))
            vacate(&scheduler->places, sequence);
    }
    sequence->phase = SEQUENCE_FINISHED;
    TAILQ_INSERT_TAIL(&scheduler->finished, sequence, link);
}

void scheduler_end(struct scheduler *scheduler, struct sequence *sequence, enum status failure)
{
    if (sequence->ended || sequence->phase >= SEQUENCE_FINISHED)
        return;
    sequence->ended = true;
    sequence->failure = failure;
    if (sequence->busy_until > scheduler->n_retired)
        pipeline_abandon_ended(scheduler->pipeline);
    finish_if_over(scheduler, sequence);
}

/* Steps in flight may still copy from it, but they precede whatever reuses its slot or pages. */
void scheduler_release(struct scheduler *scheduler, struct sequence *sequence)
{
    TAILQ_REMOVE(&scheduler->kept, sequence, link);
    vacate(&scheduler->places, sequence);
}

static void admit_waiting(struct scheduler *scheduler, struct flight *flight)
{
    flight->n_admissions = 0;
    for (struct sequence *sequence; (sequence = TAILQ_FIRST(&scheduler->waiting));) {
        /* With nothing running, waiting frees nothing. */
        bool last_chance = TAILQ_EMPTY(&scheduler->running);
        struct admission *admission = &flight->admissions[flight->n_admissions];
        if (!admit(&scheduler->places, admission, sequence, &scheduler->kept, last_chance)) {
            if (last_chance)
                scheduler_end(scheduler, sequence, ERR_LIMIT);
            return;
        }
        flight->n_admissions++;
        scheduler->tokens_cached += sequence->n_cached;
        sequence->phase = SEQUENCE_RUNNING;
        sequence->busy_until = scheduler->n_launched + 1;
        TAILQ_REMOVE(&scheduler->waiting, sequence, link);
        TAILQ_INSERT_TAIL(&scheduler->running, sequence, link);
    }
}

/* False if no row is ready. A sequence that was just admitted always has one. */
static bool launch_step(struct scheduler *scheduler, struct flight *flight)
{
    const struct capacity *capacity = &scheduler->places.capacity;
    admit_waiting(scheduler, flight);
    struct step_counts counts =
        choose_shares(flight->shares, &scheduler->running, capacity, scheduler->packing);
    if (!counts.n_rows)
        return false;

    const struct sequence *first = flight->shares[0].sequence;
    size_t n_earlier = first->position > first->first_output ? first->position - first->first_output : 0;
    flight->logits = first->logits ? first->logits + n_earlier * scheduler->n_vocab : NULL;
    flight->step = step_at(flight->step.counts, shape_for(counts, capacity));
    write_step(flight->step, counts, flight->shares);
    pipeline_launch(scheduler->pipeline);

    scheduler->n_launched++;
    for (int32_t span = 0; span < counts.n_spans; span++)
        flight->shares[span].sequence->busy_until = scheduler->n_launched;
    return true;
}

/* False when the landed flight has no more. */
static bool next_result(struct scheduler *scheduler, struct news *news)
{
    const struct flight *flight = scheduler->landed;
    while (scheduler->next_output < flight->step.counts->n_outputs) {
        struct step_result result = flight->results[scheduler->next_output];
        struct step_output output = flight->step.outputs[scheduler->next_output++];
        struct sequence *sequence = flight->shares[output.span].sequence;
        int32_t position = flight->step.rows[output.row].position;
        if (!sequence->ended && isnan(result.logprob)) {
            sequence->failed_at = position;
            scheduler_end(scheduler, sequence, ERR_NUMERIC);
        }
        if (sequence->ended || sequence->logits)
            continue;
        bool drawn = output.target == TARGET_DRAW;
        if (drawn) {
            sequence->last_token = result.token;
            sequence->n_drawn++;
        }
        *news = (struct news){drawn ? NEWS_TOKEN : NEWS_SCORE, sequence, result, position + 1};
        return true;
    }
    return false;
}

static void retire_landed(struct scheduler *scheduler)
{
    pipeline_retire(scheduler->pipeline);
    scheduler->landed = NULL;
    scheduler->n_retired++;
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->running), *next; sequence; sequence = next) {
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
    if (stays(sequence)) {
        sequence->phase = SEQUENCE_KEPT;
        TAILQ_INSERT_TAIL(&scheduler->kept, sequence, link);
    }
    *news = (struct news){.kind = NEWS_DONE, .sequence = sequence};
    return true;
}

/* A step's results go out before another is packed, so that a sequence that stops wastes one row at most. */
enum status scheduler_next(struct scheduler *scheduler, struct news *news, struct error *err)
{
    if (scheduler->landed) {
        if (next_result(scheduler, news))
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
    scheduler->next_output = 0;
    *news = (struct news){.kind = scheduler->landed ? NEWS_STEP : NEWS_IDLE};
    return STATUS_OK;
}

enum status scheduler_count(struct scheduler *scheduler, struct scheduler_counts *counts, struct error *err)
{
    counts->steps = scheduler->n_launched;
    counts->tokens_cached = scheduler->tokens_cached;
    return pipeline_count(scheduler->pipeline, &counts->pipeline, err);
}
