cases += files('test_loader.c')
