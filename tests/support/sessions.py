"""Write TensorFlow 1's forms with the TensorFlow that is installed."""

from contextlib import contextmanager

import numpy as np


@contextmanager
def session(resource_variables=False):
    """A fresh graph in TensorFlow 1's manner, with Switch and Merge for its conditions."""
    import tensorflow.compat.v1 as tf
    from tensorflow.python.ops import control_flow_util

    was_enabled, control_flow_util.ENABLE_CONTROL_FLOW_V2 = control_flow_util.ENABLE_CONTROL_FLOW_V2, False
    config = tf.ConfigProto(
        device_count={"CPU": 2}, graph_options={"rewrite_options": {"disable_meta_optimizer": True}}
    )
    try:
        with tf.Graph().as_default(), tf.Session(config=config) as opened:
            tf.get_variable_scope().set_use_resource(resource_variables)
            yield opened
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = was_enabled


def weight(name, *shape, low=-1.0, high=1.0, **options):
    """A variable whose value depends only on its name, so that a second graph can have the same."""
    import tensorflow.compat.v1 as tf

    value = np.random.default_rng(list(name.encode())).uniform(low, high, shape).astype(np.float32)
    return tf.get_variable(name, initializer=value, **options)


def save_checkpoint(opened, folder, name="model.ckpt", **saver_options):
    import tensorflow.compat.v1 as tf

    opened.run(tf.global_variables_initializer())
    tf.train.Saver(**saver_options).save(opened, str(folder / name))
    return folder / name
