sources += files('config.c', 'reader.c', 'rope.c', 'unsupported.c')
