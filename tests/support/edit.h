/* Makes changed copies of the test models. */
#pragma once

#include "gguf/gguf.h"
#include "tests/support/harness.h"

enum { TYPE_ID_TQ1_0 = 34, TYPE_ID_UNDEFINED = 1234 }; /* neither is supported */

struct tensor {
    struct gguf_string name;
    uint32_t type;
    int rank;
    int64_t shape[4];
    const uint8_t *data;
    size_t bytes;
    size_t hole_bytes; /* zeros before the data, which take no room on the disk */
};

struct edit {
    const uint8_t *original; /* the fixture's bytes */
    size_t n_original_bytes;
    struct gguf_value values[64];
    struct tensor tensors[256];
    size_t n_values, n_tensors;
};

struct edit *edit_file(const char *path);
struct edit *edit_fixture(const char *name);

void set_integer(struct edit *edit, const char *key, int64_t integer);
void set_integers(struct edit *edit, const char *key, const int32_t *integers, size_t count);
void set_long_integers(struct edit *edit, const char *key, const uint64_t *integers, size_t count);
void set_flag(struct edit *edit, const char *key, bool flag);
void set_real(struct edit *edit, const char *key, float real);
void set_string(struct edit *edit, const char *key, const char *text);
void drop_keys(struct edit *edit, const char *start_of_key);

struct tensor *find_tensor(struct edit *edit, const char *name); /* or NULL */
/* The caller may change its fields. */
struct tensor *tensor_named(struct edit *edit, const char *name);
void drop_tensor(struct edit *edit, const char *name);
/* A second tensor with the same contents. */
void copy_tensor(struct edit *edit, const char *name, const char *new_name);
/* Replaces tensors, whose names end with NULL, by one that has all their rows. They must share a type. */
void join_tensors(struct edit *edit, const char *new_name, const char *const *names);
/* A new F32 tensor of zeros, whose values it returns for changing. */
float *add_floats(struct edit *edit, const char *name, int64_t n_in, int64_t n_out, int64_t n_stacked);
/* Turns a tensor into F32, and returns its values for changing. */
float *floats_of(struct edit *edit, const char *name, size_t *n_values);
void scale_as_floats(struct edit *edit, const char *name, float factor);
/* Cuts each value's low bits. */
void make_bf16(struct edit *edit, const char *name);

const char *make_folder(void); /* a temporary one, for the caller to remove */

/* Each of these ends the edit. Only save_edited leaves a file behind. */
void abandon_edit(struct edit *edit);
void save_edited(const char *path, struct edit *edit);
voltaic_status open_edited(voltaic_model **model, struct edit *edit);
voltaic_model *edited(struct edit *edit);

/* A reciter that finds all tokens equally likely. */
voltaic_model *open_uniform(void);
