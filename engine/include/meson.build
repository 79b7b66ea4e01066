# What embedders get. A parent project builds only the library that it links, and installs only a shared one.
is_top = not meson.is_subproject()
wants_static = get_option('default_library') == 'static'

public_headers = include_directories('.')

exports = meson.current_source_dir() / 'exports.map'
libvoltaic = shared_library('voltaic',
  link_whole: libvoltaic_inner,
  dependencies: [system_deps, cuda_runtime, shared_deps],
  link_args: '-Wl,--version-script=' + exports,
  link_depends: exports,
  version: meson.project_version(),
  soversion: '0',
  build_by_default: is_top,
  install: is_top or not wants_static)

# One object, in which all names but voltaic_* are local. The CUDA runtime goes in too, or else an embedder's
# own, perhaps CUDA 13's, would take its calls. So does libgcc's CPU detection, since rustc leaves that out.
# Section groups are dissolved, or the final link would discard ours for an embedder's of the same name.
prelinked = custom_target('prelinked',
  input: libvoltaic_inner,
  output: 'prelinked.o',
  command: [cc.cmd_array(), '-r', '-nostdlib', '-Wl,--force-group-allocation', '-o', '@OUTPUT@',
    '-Wl,--whole-archive', '@INPUT@', '-Wl,--no-whole-archive', cuda_runtime_args, '-lgcc'])
sealed = custom_target('sealed',
  input: prelinked,
  output: 'voltaic.o',
  command: [find_program('objcopy'), '--wildcard', '--keep-global-symbol=voltaic_*', '@INPUT@', '@OUTPUT@'])
libvoltaic_static = static_library('voltaic', sealed, pic: true, build_by_default: is_top, install: is_top)

meson.override_dependency('voltaic', declare_dependency(
  include_directories: public_headers,
  link_with: wants_static ? libvoltaic_static : libvoltaic,
  dependencies: wants_static ? [system_deps, shared_deps] : []))

if is_top
  install_headers('voltaic.h')
  import('pkgconfig').generate(libvoltaic_static,
    description: 'Language-model inference for NVIDIA Volta',
    libraries_private: [system_deps, shared_deps])
endif
