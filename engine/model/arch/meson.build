# Each is a file here, which defines NAME_family.
families = [
  'gemma3',
  'llama',
  'mistral3',
  'qwen2',
  'qwen3',
  'qwen35',
]

sources += files('family.c')
foreach family : families
  sources += files(family + '.c')
endforeach
configure_file(output: 'families.h', configuration: {'FAMILIES(X)': 'X(' + ') X('.join(families) + ')'})
