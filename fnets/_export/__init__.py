"""Artifacts of functions: traced, stored with their weights, checked, and run again. A model's is one of these."""

from fnets._export.artifact import Artifact, Traceable, check_options, check_size
from fnets._export.bundles import choose_shapes, write_programs
from fnets._export.contents import inspect, read_params
from fnets._export.functions import Function, load_function, save_function
from fnets._export.programs import PLATFORMS, PROGRAMS, NotExportable, Program, ProgramSet
from fnets._export.signature import ArraySpec, Port
from fnets._export.stablehlo import write_stablehlo
