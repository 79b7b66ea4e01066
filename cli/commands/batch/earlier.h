/* The records that earlier runs left in the output: which of them stand, and whether they are this batch's.
 */
#pragma once

#include "cli/commands/batch/input.h"

struct record {
    int64_t place;       /* its line of the output */
    int64_t line_number; /* of the input, if that is all that it is known by; otherwise 0 */
    struct digest digest;
    uint64_t message_hash; /* of an error */
    size_t twin;           /* 1 + the index of an earlier result for the same line, or 0 */
    int32_t n_cut_replies;
    bool is_error, has_digest;
    bool is_claimed;  /* by a line of the input */
    bool is_obsolete; /* an error, or a second answer to one request, that is to leave the output */
};

/* Set the first three, and zero the rest. */
struct earlier {
    const char *name; /* the output's */
    struct shard shard;
    uint64_t model; /* its digest */

    struct record *records; /* in the output's order */
    size_t n_records, capacity;
    json_t *indices;   /* by key, of the record that counts */
    int64_t n_results; /* less those that have turned out to have no line */
    int64_t n_unchecked;
};

/* Takes the record on line `place` of the output. Refuses one of another model or shard. */
enum outcome earlier_add(struct earlier *earlier, const json_t *object, int64_t place);

/* Finds the entry's record, or NULL. Refuses a result that does not answer the entry. */
enum outcome earlier_claim(struct earlier *earlier, const struct entry *entry, struct record **record);

/* Deals with the records that no line has claimed, once all `n_lines` of the input have been seen. */
enum outcome earlier_conclude(struct earlier *earlier, int64_t n_lines);

/* Whether the entry, once parsed, would only fail again as its record says. */
bool error_stands(const struct record *record, const struct entry *entry, const struct digester *digester);

void earlier_free(struct earlier *earlier);
