cases += files('test_bridge.c', 'test_pack.c', 'test_pipeline.c', 'test_prefix.c', 'test_reuse.c')
