"""mamba_ssm's layers and its language model.

Each class has the attributes of the original and needs no others, so a model that the original
pickled runs here.
"""
