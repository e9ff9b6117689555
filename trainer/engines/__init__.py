"""Accelerate and DeepSpeed behind one interface. No other package imports either."""
