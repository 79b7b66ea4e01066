sources += files('config.c', 'reader.c', 'rope.c', 'keys.c')
