"""Preparing and unpreparing claims, and putting right what crashes and reboots leave."""
