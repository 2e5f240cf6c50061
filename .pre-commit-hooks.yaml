- id: perfmatrix-generate
  name: Regenerate perfmatrix workflows
  entry: perfmatrix generate
  language: python
  files: ^(perfmatrix|manifests/[^/]+)\.ya?ml$
  require_serial: true
