sources += files(
  'bpe.c',
  'encode.c',
  'merge.c',
  'open.c',
  'rules.c',
  'sentencepiece.c',
  'special.c',
  'stop.c',
  'utf8.c',
  'vocabulary.c',
  'words.c')
