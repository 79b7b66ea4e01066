/* The commands, and the answers to --help and --list-devices. */
#pragma once

#include "cli/common/settings.h"

/* Bits, so that a flag can name the commands that take it. */
enum {
    NO_COMMAND = 1,
    RUN = 2,
    SCORE = 4,
    TOKENIZE = 8,
    INFO = 16,
    BENCH = 32,
    DOCTOR = 64,
    BATCH = 128,
    CHAT = 256,
    SERVE = 512,
};

/* `model` is open, and not yet loaded. The doctor takes none, and gets NULL for both. */
typedef enum outcome command_fn(const struct settings *settings, voltaic_model *model,
                                const voltaic_model_info *facts);

struct command {
    const char *name;
    unsigned bit;
    command_fn *execute;
    const char *usage, *summary;
};

extern const struct command commands[]; /* ends with a NULL name */

command_fn command_run, command_batch, command_score, command_tokenize, command_info, command_bench,
    command_doctor;
command_fn command_chat, command_serve;

/* With NULL, the overall help. */
void print_help(const struct command *command);
enum outcome print_devices(void);
