/* Why a request was refused or failed, in terms that any protocol can report. */
#pragma once

#include "voltaic.h"

#include <stdbool.h>

struct api_error {
    voltaic_status status;
    const char *code; /* static */
    char param[64];   /* the field at fault; may be empty */
    char message[1280];
    bool is_disk_full;
};

/* These fill the error, and return its status. `param` may be NULL. */
__attribute__((format(printf, 4, 5))) voltaic_status api_refuse(struct api_error *error, const char *code,
                                                                const char *param, const char *format, ...);
voltaic_status api_out_of_memory(struct api_error *error);
voltaic_status api_library_error(struct api_error *error, const char *param, const voltaic_error *cause);

/* Otherwise the fault is ours, or the machine's. */
bool api_blames_request(const struct api_error *error);
