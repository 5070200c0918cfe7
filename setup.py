from setuptools import setup

setup(cffi_modules=["native/build.py:make_builder"], options={"bdist_wheel": {"py_limited_api": "cp311"}})
