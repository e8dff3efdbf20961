"""Reads a cluster for people: who holds each GPU, and why a pod has none."""
