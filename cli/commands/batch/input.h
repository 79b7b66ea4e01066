/* A batch's input: which lines are this shard's, what each is known by, and what it asks for. */
#pragma once

#include "cli/commands/batch/digest.h"
#include "cli/commands/batch/lines.h"

/* Deals runs of lines to the shards in turn. */
struct dealer {
    struct shard shard;
    int64_t n_dealt, run_end, n_runs;
};

struct input {
    struct line_reader reader;
    struct dealer dealer;
    const struct digester *digester;
    json_t *first_lines; /* the number of the first line with each id, by key */
    int64_t n_lines;     /* of this shard, in all; -1 for a stream */
};

/* One line of the input. */
struct entry {
    int64_t line_number;
    json_t *custom_id; /* JSON's null if it has none that is usable */
    uint64_t identity; /* the same in any shard or run, and with or without blank lines */
    bool is_ours;      /* and not another shard's */
    json_t *object;    /* the whole line; may be NULL with an error */
    const char *url;
    json_t *body; /* NULL with an error */
    struct digest digest;
    struct api_error error; /* its status is nonzero if the line is bad */
};

/* Reads a file once through, to count it and refuse what is not JSON Lines. Close it even after a failure. */
enum outcome input_open(struct input *input, const struct settings *settings,
                        const struct digester *digester);
void input_close(struct input *input);

/* Goes back to the first line of a file. */
enum outcome input_rewind(struct input *input);

/* The next line of any shard. As with read_line, a line number of 0 means none. Free it even after a failure.
 */
enum outcome input_next(struct input *input, struct entry *entry, bool may_wait);
void entry_free(struct entry *entry);

/* "1/4". A struct, so that a call can stand in an argument list. */
struct shard_name {
    char text[24];
};
struct shard_name shard_name(struct shard shard);

/* What matches a result with its line: the id as JSON, or without one the number, which no id can look like.
 * Release it with free. NULL without memory. */
char *key_of(const json_t *custom_id, int64_t line_number);
