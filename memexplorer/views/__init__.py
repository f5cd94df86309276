"""What people see: text, the HTML card, figures, the dashboard and exports."""
