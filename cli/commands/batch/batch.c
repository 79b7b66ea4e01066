/* voltaic batch: keeps a window of lines submitted, and writes each as it ends. */
#include "cli/commands/batch/output.h"
#include "cli/commands/batch/progress.h"
#include "cli/commands/batch/state_path.h"
#include "cli/commands/commands.h"
#include "cli/common/interrupt.h"
#include "cli/common/prompt_cache.h"
#include "cli/common/runner.h"
#include "cli/common/service.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

/* Requests beyond -np refill places at once, and let the scheduler see which prompts share a prefix. */
enum { WINDOW_PER_SEQUENCE = 4, WINDOW_TOKENS = 1 << 20 };
enum { MAX_ERRORS_SAID = 10 };

/* A line that was submitted. */
struct task {
    LIST_ENTRY(task) link;
    struct entry entry;
    struct api_call *call;
};

struct job {
    const struct settings *settings;
    voltaic_model *model;
    struct service service;
    struct prompt_cache cache;
    struct digester digester;
    struct input input;
    struct output output;
    struct progress progress;
    struct runner runner; /* zeroed until a line needs the model */
    LIST_HEAD(, task) tasks;
    struct api_load window;
};

/* ---- Lines that end ---- */

/* Writes a response, or with NULL the entry's error. */
static enum outcome record(struct job *job, const struct entry *entry, json_t *body)
{
    /* These say nothing about the line, so the next run should try it again. */
    if (entry->error.status == VOLTAIC_ERROR_CANCELLED)
        return SUCCEEDED;
    if (entry->error.status == VOLTAIC_ERROR_MEMORY || entry->error.status == VOLTAIC_ERROR_DEVICE ||
        entry->error.is_disk_full)
        return complain(FAILED, "line %" PRId64 ": %s", entry->line_number, entry->error.message);

    enum outcome outcome = output_write(&job->output, entry, body);
    if (outcome)
        return outcome;
    job->progress.n_written++;
    job->progress.n_cut += count_cut_replies(body);
    if (!body && ++job->progress.n_failed <= MAX_ERRORS_SAID)
        say("line %" PRId64 ": %s", entry->line_number, entry->error.message);
    return SUCCEEDED;
}

static void task_free(struct job *job, struct task *task)
{
    struct api_load load = api_load_of(task->call);
    job->window.n_requests -= load.n_requests;
    job->window.n_prompt_tokens -= load.n_prompt_tokens;
    LIST_REMOVE(task, link);
    api_close(task->call);
    entry_free(&task->entry);
    free(task);
}

static enum outcome finish_task(struct job *job, struct task *task)
{
    json_t *body;
    struct entry *entry = &task->entry;
    /* Such an error is not worth another load. One that depends on the machine or its files is. */
    if (api_respond(&body, task->call, &entry->error) && api_blames_request(&entry->error) &&
        strcmp(entry->error.param, "save_state") != 0)
        entry->digest = digest_with_room(&job->digester, entry->digest);
    enum outcome outcome = record(job, entry, body);
    json_decref(body);
    task_free(job, task);
    return outcome;
}

static enum outcome take_event(struct job *job)
{
    voltaic_event event = {.size = sizeof event};
    voltaic_error error;
    if (voltaic_poll(job->runner.context, &event, &error))
        return library_failure(&error);
    struct task *task = api_collect(&job->service.api, &event);
    enum outcome outcome = task ? finish_task(job, task) : SUCCEEDED;
    if (!outcome)
        progress_note(&job->progress, &event);
    return outcome;
}

/* ---- Lines that start ---- */

static enum outcome load_model(struct job *job)
{
    voltaic_context_options options = job->settings->context;
    options.min_context = job->cache.n_tokens + 1;
    enum outcome outcome = output_check_room(&job->output);
    if (!outcome)
        outcome = runner_open(&job->runner, job->settings, job->model, &options);
    if (!outcome)
        outcome = prompt_cache_load(&job->cache, job->runner.context, true);
    if (outcome)
        return outcome;
    job->service.api.context = job->runner.context;
    progress_start(&job->progress, job->output.fd);
    return SUCCEEDED;
}

/* Takes the call, and its own reference to the entry. */
static enum outcome start_task(struct job *job, const struct entry *entry, struct api_call *call)
{
    struct task *task = malloc(sizeof *task);
    if (!task) {
        api_close(call);
        return out_of_memory();
    }
    *task = (struct task){.entry = *entry, .call = call};
    json_incref(entry->object);
    json_incref(entry->body);
    LIST_INSERT_HEAD(&job->tasks, task, link);
    struct api_load load = api_load_of(call);
    job->window.n_requests += load.n_requests;
    job->window.n_prompt_tokens += load.n_prompt_tokens;

    enum outcome outcome = job->runner.context ? SUCCEEDED : load_model(job);
    if (outcome)
        return outcome;
    if (!api_submit(call, task))
        return finish_task(job, task);
    if (was_interrupted()) /* Ctrl-C cancels only what had been submitted by then */
        voltaic_cancel(job->runner.context, 0);
    return SUCCEEDED;
}

static enum outcome take_entry(struct job *job, struct entry *entry)
{
    struct record *earlier;
    enum outcome outcome = earlier_claim(&job->output.earlier, entry, &earlier);
    if (outcome || !entry->is_ours)
        return outcome;
    if (earlier && !earlier->is_error) {
        job->progress.n_skipped++;
        job->progress.n_cut_before += earlier->n_cut_replies;
        return SUCCEEDED;
    }
    struct api_call *call = NULL;
    if (!entry->error.status)
        api_parse(&call, &job->service.api, entry->url, entry->body, entry->identity, &entry->error);
    if (earlier && error_stands(earlier, entry, &job->digester)) {
        api_close(call);
        job->progress.n_skipped++;
        job->progress.n_failed_before++;
        return SUCCEEDED;
    }
    if (earlier)
        earlier->is_obsolete = true;
    return call ? start_task(job, entry, call) : record(job, entry, NULL);
}

static bool has_room(const struct job *job)
{
    return job->window.n_requests < (size_t)job->settings->context.n_parallel * WINDOW_PER_SEQUENCE &&
           job->window.n_prompt_tokens < WINDOW_TOKENS;
}

/* Waits for input only while nothing runs. So the window is empty afterwards only if no line is to come. */
static enum outcome fill_window(struct job *job)
{
    enum outcome outcome = SUCCEEDED;
    for (bool has_more = true; !outcome && has_more && has_room(job);) {
        struct entry entry;
        outcome = input_next(&job->input, &entry, !job->window.n_requests);
        has_more = entry.line_number;
        if (!outcome && has_more)
            outcome = take_entry(job, &entry);
        entry_free(&entry);
    }
    return outcome;
}

/* ---- The job ---- */

/* Reads a file once more, to refuse the output of another job before anything is loaded or written. */
static enum outcome check_lines(struct job *job)
{
    enum outcome outcome = SUCCEEDED;
    for (bool has_more = true; !outcome && has_more;) {
        struct entry entry;
        outcome = input_next(&job->input, &entry, true);
        has_more = entry.line_number;
        if (!outcome && has_more)
            outcome = earlier_claim(&job->output.earlier, &entry, &(struct record *){NULL});
        entry_free(&entry);
    }
    if (!outcome)
        outcome = earlier_conclude(&job->output.earlier, job->input.reader.n_lines);
    return outcome ? outcome : input_rewind(&job->input);
}

static enum outcome run_lines(struct job *job)
{
    job->progress.n_lines = job->input.n_lines;
    job->progress.n_parallel = job->settings->context.n_parallel;
    job->progress.n_earlier = job->output.earlier.n_results;
    enum outcome outcome = fill_window(job);
    while (!outcome && job->window.n_requests) {
        outcome = take_event(job);
        if (!outcome)
            outcome = fill_window(job);
    }
    if (!outcome && job->input.n_lines < 0 && !was_interrupted()) /* a stream is checked as it comes */
        outcome = earlier_conclude(&job->output.earlier, job->input.reader.n_lines);
    if (!outcome)
        progress_summarise(&job->progress);

    for (struct task *task = LIST_FIRST(&job->tasks), *next; task; task = next) {
        next = LIST_NEXT(task, link);
        task_free(job, task);
    }
    return runner_close(&job->runner, outcome);
}

static enum outcome run_files(struct job *job)
{
    enum outcome outcome = input_open(&job->input, job->settings, &job->digester);
    if (!outcome) {
        outcome = output_open(&job->output, job->settings, job->digester.model);
        if (!outcome && job->output.earlier.n_records && job->input.n_lines >= 0)
            outcome = check_lines(job);
        if (!outcome)
            outcome = run_lines(job);
        outcome = output_close(&job->output, outcome);
    }
    input_close(&job->input);

    int64_t n_failed = job->progress.n_failed + job->progress.n_failed_before;
    if (!outcome && n_failed)
        return complain(FAILED, "%" PRId64 " line%s failed; see the errors in %s", n_failed,
                        n_failed == 1 ? "" : "s", job->output.name);
    return outcome;
}

enum outcome command_batch(const struct settings *settings, voltaic_model *model,
                           const voltaic_model_info *facts)
{
    struct job job = {.settings = settings, .model = model};
    enum outcome outcome = service_open(&job.service, settings, model, facts);
    if (!outcome)
        outcome = prompt_cache_check(&job.cache, settings, model, false);
    if (!outcome)
        outcome = check_state_folder(settings);
    if (!outcome)
        outcome = digester_open(&job.digester, &job.service);
    if (!outcome) {
        job.service.api.place_state = place_state;
        job.service.api.defaults.seed = choose_seed(settings);
        outcome = run_files(&job);
    }
    digester_close(&job.digester);
    service_close(&job.service);
    return outcome;
}
