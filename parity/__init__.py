"""Did these two training runs do the same thing, and if not, where and why?"""
