/* The error record that every layer fills in. */
#pragma once

/* The values are public: voltaic.h repeats them as VOLTAIC_ERROR_*. */
enum status {
    STATUS_OK = 0,
    ERR_ARGUMENT = 1,
    ERR_IO = 2,
    ERR_FORMAT = 3,
    ERR_UNSUPPORTED = 4,
    ERR_MEMORY = 5,
    ERR_DEVICE = 6,
    ERR_TEXT = 7,
    ERR_LIMIT = 8,
    ERR_NUMERIC = 9,
    ERR_CANCELLED = 10,
};

struct error {
    enum status status;
    char message[1020];
};

__attribute__((format(printf, 3, 4))) void error_set(struct error *err, enum status status,
                                                     const char *format, ...);

/* Puts a path before a message about that file. */
enum status blame_file(const char *path, struct error *err);

/* Records a failure and yields its status. A macro, so that analysers see that it is never STATUS_OK. */
#define fail(err, status, ...) (error_set((err), (status), __VA_ARGS__), (status))
