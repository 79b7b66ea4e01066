#include "cli/commands/batch/progress.h"
#include "cli/api/fields.h"
#include "cli/common/runner.h"

#include <inttypes.h>
#include <unistd.h>

static const double redraw_seconds = 0.2, plain_line_seconds = 30;

void progress_start(struct progress *progress, int output_fd)
{
    progress->start = clock_seconds();
    progress->redraws = isatty(STDERR_FILENO) && !isatty(output_fd);
}

/* Lines that fail take next to no time. */
static int64_t n_answered(const struct progress *progress)
{
    return progress->n_written - progress->n_failed;
}

static void show(struct progress *progress, double now)
{
    double seconds = now - progress->start;
    int64_t n_done = progress->n_earlier + progress->n_failed_before + progress->n_written;
    int64_t n_left = progress->n_lines - n_done;
    char total[32] = "", time_left[48] = "", text[192];
    if (n_left >= 0)
        snprintf(total, sizeof total, "/%" PRId64, progress->n_lines);
    if (n_left > 0 && n_answered(progress)) {
        int64_t left = (int64_t)(seconds * (double)n_left / (double)n_answered(progress) + 0.5);
        snprintf(time_left, sizeof time_left, ", %" PRId64 ":%02d:%02d left", left / 3600,
                 (int)(left / 60 % 60), (int)(left % 60));
    }
    snprintf(text, sizeof text, "%" PRId64 "%s lines, prompts %.0f t/s, generation %.0f t/s%s", n_done, total,
             (double)(progress->n_prompt - progress->n_cached) / seconds,
             (double)progress->n_generated / seconds, time_left);
    if (progress->redraws)
        show_status(text);
    else
        say("%s", text);
    progress->last_shown = now;
}

void progress_note(struct progress *progress, const voltaic_event *event)
{
    /* A prompt counts as soon as it is known to be computed. */
    bool is_token = event->kind == VOLTAIC_EVENT_TOKEN;
    bool has_ended_well = event->kind == VOLTAIC_EVENT_DONE && event->finish != VOLTAIC_FINISH_FAILURE;
    if (is_token ? event->n_generated == 1 : has_ended_well && !event->n_generated) {
        progress->n_prompt += event->n_prompt;
        progress->n_cached += event->n_cached;
    }
    progress->n_generated += is_token;
    if (event->kind == VOLTAIC_EVENT_DONE)
        add_rounds(&progress->rounds, event);

    double now = clock_seconds(), since = progress->last_shown ? progress->last_shown : progress->start;
    /* Lines that start together end together, so fewer would overstate the time left. */
    bool is_first_estimate = !progress->last_shown && n_answered(progress) >= progress->n_parallel;
    if (is_first_estimate || now - since >= (progress->redraws ? redraw_seconds : plain_line_seconds))
        show(progress, now);
}

int32_t count_cut_replies(const json_t *body)
{
    /* A line that only scores its prompt has no reply to cut. */
    if (!json_integer_value(field_of(field_of(body, "usage"), "completion_tokens")))
        return 0;
    const json_t *choices = field_of(body, "choices");
    int32_t n_cut = 0;
    for (size_t i = 0; i < json_array_size(choices); i++)
        n_cut += is_word(field_of(json_array_get(choices, i), "finish_reason"), "length");
    return n_cut;
}

void progress_summarise(const struct progress *progress)
{
    if (progress->start) {
        double seconds = clock_seconds() - progress->start;
        int64_t n_computed = progress->n_prompt - progress->n_cached + progress->n_generated;
        say("tokens: %" PRId64 " of prompts (%" PRId64 " cached), %" PRId64 " generated; %.3f s, %.2f t/s%s",
            progress->n_prompt, progress->n_cached, progress->n_generated, seconds,
            (double)n_computed / seconds, format_rounds(progress->rounds).text);
    }
    if (progress->n_cut || progress->n_cut_before)
        say("replies that hit a limit of length: %" PRId64 " written, %" PRId64 " already in the output",
            progress->n_cut, progress->n_cut_before);
    say("lines: %" PRId64 " written (%" PRId64 " failed), %" PRId64 " already in the output (%" PRId64
        " failed)",
        progress->n_written, progress->n_failed, progress->n_skipped, progress->n_failed_before);
}
