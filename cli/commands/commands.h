/* The commands, and the answer to --list-devices. */
#pragma once

#include "cli/common/settings.h"

command_fn command_run, command_chat, command_batch, command_serve, command_score, command_tokenize,
    command_info, command_bench, command_doctor;

enum outcome print_devices(void);
