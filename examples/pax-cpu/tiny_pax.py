"""A Pax experiment that is small enough for a CPU."""

from paxml.tasks.lm.params import lm_cloud


class Tiny(lm_cloud.LmCloudSpmd):
    NUM_LAYERS = 2
    MODEL_DIMS = 32
    HIDDEN_DIMS = 128
    DIMS_PER_HEAD = 8
    VOCAB_SIZE = 256
    MAX_SEQ_LEN = 32
    PERCORE_BATCH_SIZE = 2
    # Set from the command line.
    ICI_MESH_SHAPE = None
    STEPS = None

    def task(self):
        task = super().task()
        task.train.num_train_steps = self.STEPS
        task.train.summary_interval_steps = 10
        return task
