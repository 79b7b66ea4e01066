executable('voltaic-logits', 'voltaic_logits.c', include_directories: root, dependencies: library_dep)
