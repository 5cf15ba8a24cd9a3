"""``Runtime``, ``@step``, the one dispatch path, run state, pauses and the live event stream."""
