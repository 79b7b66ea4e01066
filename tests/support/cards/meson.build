simulated_cards = static_library('simulated_cards',
  'simulated.c',
  nvcc_path == '' ? 'no_card.c' : compile_cuda.process('card.cu'),
  include_directories: root)

executable('bench_cards', 'bench.c', include_directories: root, link_with: simulated_cards, dependencies: library_dep)
