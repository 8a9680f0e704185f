"""Trend regression: when did a rate change course, and by how much?"""
