"""`tidegate demo`"""
