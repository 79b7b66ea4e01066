cases += files('test_bridge.c', 'test_prefix.c', 'test_reuse.c', 'test_sched.c')
