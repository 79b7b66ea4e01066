sources += files('checks.c', 'doctor.c', 'links.c', 'trials.c')
