"""Makes an Artifact into what users ship. Each kind of package is one module with its templates.

A kind gives files, and `folders.write_folder` writes them. It adds to the Artifact's C, and never changes it.
"""
