#include "engine/plan/settings.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void log_line(const voltaic_load_options *options, int32_t level, const char *format, ...)
{
    char line[2 * sizeof(struct error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    if (options->log)
        options->log(options->user, level, line);
}

/* ---- Selectors ---- */

#define TWO_WAY(name, first, second, help)                                                                   \
    {                                                                                                        \
        {sizeof(voltaic_selector), name, first "|" second, first, help},                                     \
        {                                                                                                    \
            first, second                                                                                    \
        }                                                                                                    \
    }

static const struct selector_entry {
    voltaic_selector described;
    const char *values[3];
} selectors[N_SELECTORS] = {
    [SELECT_ROUTE] = {{sizeof(voltaic_selector), "route", "auto|dp4a|tensor", "auto",
                       "the kernels that a card runs"},
                      {"auto", "dp4a", "tensor"}},
    [SELECT_GRAPHS] =
        TWO_WAY("graphs", "on", "off", "replay captured graphs instead of launching each kernel"),
    [SELECT_PARALLEL_LOAD] = TWO_WAY("parallel-load", "on", "off", "upload weights to all cards at once"),
    [SELECT_BRIDGE] = TWO_WAY("bridge", "on", "off", "overlap steps and transfers across stages"),
    [SELECT_UNIT_RESCALE] =
        TWO_WAY("unit-rescale", "on", "off", "skip attention's rescale when every factor is 1"),
    [SELECT_FUSION] = TWO_WAY("fusion", "on", "off", "run neighbouring operations as one kernel"),
    [SELECT_PREFIX_REUSE] = TWO_WAY("prefix-reuse", "on", "off", "compute once what prompts have in common"),
    [SELECT_SHORT_STEPS] =
        TWO_WAY("short-steps", "on", "off", "read prompts in short steps while replies are written"),
    [SELECT_GUESS_EXPERTS] =
        TWO_WAY("guess-experts", "on", "off", "fetch an offloaded expert before its router has run"),
};

const voltaic_selector *voltaic_selector_at(int32_t index)
{
    return index >= 0 && index < N_SELECTORS ? &selectors[index].described : NULL;
}

const char *selection_value(const struct selection *selection, enum selector selector)
{
    return selectors[selector].values[selection->values[selector]];
}

static bool spells(const char *text, size_t length, const char *word)
{
    return strlen(word) == length && memcmp(text, word, length) == 0;
}

static enum status select_one(struct selection *selection, const char *item, size_t length, struct error *err)
{
    size_t name_length = strcspn(item, "=,"), value_start = name_length + (name_length < length);
    for (int i = 0; i < N_SELECTORS; i++) {
        const struct selector_entry *entry = &selectors[i];
        if (!spells(item, name_length, entry->described.name))
            continue;
        for (size_t v = 0; v < sizeof entry->values / sizeof *entry->values && entry->values[v]; v++) {
            if (spells(item + value_start, length - value_start, entry->values[v])) {
                selection->values[i] = (uint8_t)v;
                return STATUS_OK;
            }
        }
        return fail(err, ERR_ARGUMENT, "the selector %s takes %s, not \"%.*s\"", entry->described.name,
                    entry->described.values, (int)(length - value_start), item + value_start);
    }
    return fail(err, ERR_ARGUMENT, "there is no selector \"%.*s\"", (int)name_length, item);
}

enum status selection_parse(struct selection *selection, const char *text, struct error *err)
{
    *selection = (struct selection){0};
    while (text && *text) {
        size_t length = strcspn(text, ",");
        if (select_one(selection, text, length, err))
            return err->status;
        text += length + (text[length] == ',');
    }
    return STATUS_OK;
}

/* ---- Drafters ---- */

enum status drafters_parse(struct context_settings *settings, const char *text, struct error *err)
{
    settings->uses_mtp = settings->looks_up = !text;
    for (const char *item = text; item && strcmp(text, "none") != 0;) {
        size_t length = strcspn(item, ",");
        if (spells(item, length, "draft-mtp"))
            settings->uses_mtp = settings->names_mtp = true;
        else if (spells(item, length, "ngram-mod"))
            settings->looks_up = true;
        else
            return fail(err, ERR_ARGUMENT,
                        "the drafters are a list of draft-mtp and ngram-mod, or else none, and not \"%s\"",
                        text);
        item = item[length] ? item + length + 1 : NULL;
    }
    return STATUS_OK;
}

const char *drafters_name(const struct context_settings *settings)
{
    if (settings->uses_mtp)
        return settings->looks_up ? "draft-mtp,ngram-mod" : "draft-mtp";
    return settings->looks_up ? "ngram-mod" : "none";
}
