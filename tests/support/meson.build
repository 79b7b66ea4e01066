subdir('cards')

case_support = files('edit.c', 'fixtures.c', 'harness.c', 'mtp.c', 'refusal.c', 'session.c')
