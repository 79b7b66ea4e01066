/* Until the transcript is finished, a message's texts are arrays, so that each byte is copied once. */
#include "cli/api/transcript.h"
#include "cli/api/fields.h"

#include <stdlib.h>

static bool has_role(const json_t *message, const char *role)
{
    return is_word(json_object_get(message, "role"), role);
}

static json_t *last_message(const struct transcript *transcript)
{
    return json_array_get(transcript->messages, json_array_size(transcript->messages) - 1);
}

/* Takes the reference to `message`. */
static void begin_message(struct transcript *transcript, json_t *message)
{
    if (!transcript->messages)
        transcript->messages = json_array();
    message = with_field(message, "content", json_array());
    transcript->is_incomplete |= json_array_append_new(transcript->messages, message) != 0;
}

/* Takes the reference to `piece`. */
static void add_to_last(struct transcript *transcript, const char *field, json_t *piece)
{
    json_t *message = last_message(transcript);
    if (!json_object_get(message, field))
        json_object_set_new(message, field, json_array());
    transcript->is_incomplete |= json_array_append_new(json_object_get(message, field), piece) != 0;
}

static void add_piece(struct transcript *transcript, const char *role, const char *field, json_t *piece)
{
    if (!has_role(last_message(transcript), role))
        begin_message(transcript, json_pack("{s:s}", "role", role));
    add_to_last(transcript, field, piece);
}

void transcript_add_text(struct transcript *transcript, const char *role, const json_t *text)
{
    add_piece(transcript, role, "content", json_incref((json_t *)text));
}

void transcript_add_reasoning(struct transcript *transcript, const json_t *text)
{
    add_piece(transcript, "assistant", "reasoning_content", json_incref((json_t *)text));
}

void transcript_add_call(struct transcript *transcript, const json_t *id, json_t *call)
{
    add_piece(transcript, "assistant", "tool_calls",
              json_pack("{s:O, s:s, s:o}", "id", id, "type", "function", "function", call));
}

void transcript_add_result(struct transcript *transcript, const json_t *call_id)
{
    begin_message(transcript, json_pack("{s:s, s:O}", "role", "tool", "tool_call_id", call_id));
}

static bool join_texts(json_t *message, const char *field)
{
    json_t *texts = json_object_get(message, field);
    if (!json_is_array(texts))
        return true;
    if (json_array_size(texts) == 1)
        return !json_object_set(message, field, json_array_get(texts, 0));
    struct buffer joined = {0};
    for (size_t i = 0; i < json_array_size(texts); i++) {
        const json_t *text = json_array_get(texts, i);
        if (joined.length && json_string_length(text))
            buffer_append(&joined, "\n\n", 2);
        buffer_append(&joined, json_string_value(text), json_string_length(text));
    }
    bool is_joined = !json_object_set_new(message, field, buffer_string(&joined));
    free(joined.bytes);
    return is_joined;
}

json_t *transcript_finish(struct transcript *transcript)
{
    json_t *messages = transcript->messages ? transcript->messages : json_array();
    bool is_whole = !transcript->is_incomplete;
    for (size_t i = 0; is_whole && i < json_array_size(messages); i++)
        is_whole = join_texts(json_array_get(messages, i), "content") &&
                   join_texts(json_array_get(messages, i), "reasoning_content");
    if (is_whole)
        return messages;
    json_decref(messages);
    return NULL;
}

/* ---- For templates that are strict about roles ---- */

static json_t *merged(const json_t *messages, bool makes_turns_plain)
{
    struct transcript transcript = {0};
    bool is_leading = true;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i), *last = last_message(&transcript);
        is_leading = is_leading && has_role(message, "system");
        bool is_late = makes_turns_plain && !is_leading && has_role(message, "system");
        bool is_users = is_late || (makes_turns_plain && has_role(message, "user"));
        /* After a result, a user's message would make templates drop the reasoning before it. */
        bool joins_last = (is_leading && last) || (is_users && has_role(last, "user")) ||
                          (is_late && has_role(last, "tool"));
        if (!joins_last)
            begin_message(&transcript, is_late ? json_pack("{s:s}", "role", "user") : copy_of(message));
        add_to_last(&transcript, "content", json_incref(json_object_get(message, "content")));
    }
    return transcript_finish(&transcript);
}

json_t *with_one_system_message(const json_t *messages)
{
    return merged(messages, false);
}

json_t *with_plain_turns(const json_t *messages)
{
    return merged(messages, true);
}
