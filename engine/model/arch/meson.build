# Each is a file here, which defines NAME_family.
families = [
  'deepseek2',
  'gemma3',
  'gemma4',
  'gpt_oss',
  'llama',
  'mistral3',
  'muse_glimmer',
  'qwen2',
  'qwen3',
  'qwen35',
  'qwen4exp',
]

sources += files('family.c')
foreach family : families
  sources += files(family + '.c')
endforeach
configure_file(output: 'families.h', configuration: {'FAMILIES(X)': 'X(' + ') X('.join(families) + ')'})
