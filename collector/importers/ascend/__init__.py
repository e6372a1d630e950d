"""The tables and the tensor dumps of Ascend's tools."""
