"""TensorFlow writes control flow with Switch and Merge (v1), or with If and While (v2)."""

FORMS = ("v1", "v2")


def in_form(form, function):
    def traced(*tensors):
        from tensorflow.python.ops import control_flow_util

        before, control_flow_util.ENABLE_CONTROL_FLOW_V2 = control_flow_util.ENABLE_CONTROL_FLOW_V2, form == "v2"
        try:
            return function(*tensors)
        finally:
            control_flow_util.ENABLE_CONTROL_FLOW_V2 = before

    return traced
