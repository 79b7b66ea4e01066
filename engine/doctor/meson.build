sources += files(
  'attention_trials.c',
  'checks.c',
  'doctor.c',
  'links.c',
  'matrix_trials.c',
  'model.c',
  'operands.c',
  'sequence_trials.c',
)
