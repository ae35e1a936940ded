"""What every method in a comparison meets: data, schedules, exemplar rules, metrics. Never imports torch."""
