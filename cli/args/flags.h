/* The one table of flags, and the parser and the help that are made from it. */
#pragma once

#include "cli/common/settings.h"

enum flag_kind {
    /* These store at `offset` in the settings. */
    FLAG_SWITCH,  /* `min`, in an int32_t */
    FLAG_TEXT,    /* the value as it stands */
    FLAG_WORDS,   /* a list with commas, in memory of its own, to which each use of the flag adds */
    FLAG_CHOICE,  /* one of the words in `value_name`, which '|' separates */
    FLAG_INTEGER, /* an int32_t from `min` to `max` */
    FLAG_REAL,    /* a float from `min` to `max` */
    FLAG_LIST,    /* integers from `min` to `max`, added to a count_list */

    /* One flag each. */
    FLAG_ADAPTERS,
    FLAG_SCALED_ADAPTERS,
    FLAG_SEED,
    FLAG_STOP,
    FLAG_BIAS,
    FLAG_SHARD,
    FLAG_SPLIT,
    FLAG_CARDS,
    FLAG_ROUTE,
    FLAG_SELECTOR,
    FLAG_GPU_LAYERS,

    FLAG_ONLY_CHOICE, /* as FLAG_CHOICE, and `help` says why llama.cpp's other words are refused */

    FLAG_HEADING, /* no flag: `help` is the title of those that follow */
};

enum { MAX_SPELLINGS = 3 };

struct flag {
    const char *spellings[MAX_SPELLINGS];
    const char *value_name; /* NULL if it takes no value */
    unsigned commands;
    const char *help;
    enum flag_kind kind;
    size_t offset;
    double min, max;
};

extern const struct flag flags[];
extern const size_t n_flags;

static inline bool takes_flag(const struct command *command, const struct flag *flag)
{
    return flag->commands & (command ? command->bit : NO_COMMAND);
}

/* `command` may be NULL. */
void settings_defaults(struct settings *settings, const struct command *command);

/* Fills all of `settings`, which borrows from argv. Free it even after a failure. `commands` ends with a NULL
 * name. */
enum outcome settings_parse(struct settings *settings, const struct command *commands, int argc, char **argv);
void settings_free(struct settings *settings);

/* With a NULL `command`, the overall help. */
void print_help(const struct command *commands, const struct command *command);
