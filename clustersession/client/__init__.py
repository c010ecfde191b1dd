"""Sessions and jobs as users hold them. A client keeps no state: it asks the controller."""
