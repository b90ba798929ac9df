"""`cutekernels run` puts this folder on PYTHONPATH, so it holds nothing else that Python could import."""
