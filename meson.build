project('voltaic', 'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=0.61',
  default_options: ['c_std=c11', 'buildtype=release', 'warning_level=2'])

cc = meson.get_compiler('c')
add_project_arguments('-D_GNU_SOURCE', '-Wshadow', '-Wvla', language: 'c')
root = include_directories('.')

# Each folder adds to these.
sources = []
cuda_objects = []
system_deps = [dependency('threads'), cc.find_library('m')]
system_deps += dependency('libxxhash', version: '>=0.8.0').partial_dependency(compile_args: true) # inlined

subdir('gguf')
subdir('kernels')
subdir('loader')
subdir('sched')
subdir('engine')

pcre2_shared = dependency('libpcre2-8')
pcre2_static = dependency('libpcre2-8', static: true)

libvoltaic_static = static_library('voltaic', sources, cuda_objects,
  c_args: '-DVOLTAIC_VERSION="@0@"'.format(meson.project_version()),
  include_directories: root,
  dependencies: [system_deps, pcre2_shared.partial_dependency(compile_args: true)],
  gnu_symbol_visibility: 'hidden',
  pic: true,
  install: true)
libvoltaic = shared_library('voltaic',
  link_whole: libvoltaic_static,
  dependencies: [system_deps, pcre2_shared],
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'engine/exports.map',
  link_depends: 'engine/exports.map',
  soversion: '0',
  install: true)
install_headers('engine/voltaic.h')

# The whole library, linked statically. The tests also reach its inner headers.
library_dep = declare_dependency(link_with: libvoltaic_static, dependencies: [system_deps, pcre2_static])

subdir('cli')
voltaic = executable('voltaic', cli_sources,
  include_directories: include_directories('engine'),
  dependencies: [library_dep, cli_deps],
  install: true)

subdir('tools')

cmocka = dependency('cmocka', required: get_option('tests'))
if cmocka.found()
  subdir('tests')
endif
