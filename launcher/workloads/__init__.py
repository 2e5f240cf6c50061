"""Programs that are run as files, beside the code under test. They import nothing of ours."""
