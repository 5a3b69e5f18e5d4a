"""Measuring, planning and watching memory."""
